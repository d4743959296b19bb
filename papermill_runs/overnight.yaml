# CIFAR-10 for both papers and CIFAR-100 for paper B, with networks of at least 87%, for a night on two CPU cores.
dataset: {a: cifar10, b: [cifar10, cifar100]}

a:
  architecture: medium_residual
  training: &recipe
    epochs: 12
    batch_size: 125
    schedule: linear
    muon_rate: 0.08
    learning_rate: 0.15
    momentum: 0.85
    weight_decay: 0
    augmentation: {shift: 2, flip: true}
    mixed_precision: cpu too
  train_images: 45000  # the other 5,000 are for validation
  sam_radius: 0.3
  adversary: {eps: 8/255, steps: 2, relative_step: 0.625}

b:
  seen: [medium_pooled, medium_dense, medium_inverted]
  target: medium_residual
  training: *recipe
  training_of:
    medium_pooled: {epochs: 20}
    medium_inverted: {epochs: 16}
    medium_dense: {epochs: 20}
    medium_residual: {epochs: 16}
  active: {fractions: [0.2, 0.4, 0.6, 0.8], seeds: 3}
