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
  sam_radius: 0.3  # the paper's, which keeps validation accuracy within 2 points
  adversary: {eps: 8/255, steps: 2, relative_step: 0.625}
  test_images: 1000
  attacked_seeds: 5
  steps: 40
  untargeted_steps: 20
  fmn_steps: 50
  fmn_images: 300
  resemblance_images: 600
  matching: {steps: 50, step_size: 0.3, images: 22500, epochs: 24}  # as many updates as the other networks
  relabelling: {steps: 8, step_size: 0.16, rand_learning_rate: 0.15, det_learning_rate: 0.15}

b:
  seen: [medium_pooled, medium_dense, medium_inverted]
  target: medium_residual
  training: *recipe
  training_of:  # enough for each to pass 87% on CIFAR-10's validation images
    medium_pooled: {epochs: 20}
    medium_dense: {epochs: 20}
    medium_inverted: {epochs: 16}
    medium_residual: {epochs: 16}
  comparison_images: 400  # but the detectors are scored on every test image, since few are robust for all networks
  strong_images: 3000
  carlini_wagner: {steps: 50, searches: 4}
  active: {fractions: [0.2, 0.4, 0.6, 0.8], seeds: 3, test_images: 2000}

when:
  cifar100:
    b.training.epochs: 24
