# Real CIFAR-10 with small CNNs and short schedules, sized for two CPU cores.
# The whitened first layer and Muon follow Keller Jordan's airbench. There is no label smoothing, which would move JS_Δ.
dataset: cifar10

a:
  architecture: whitened_plain
  training: &recipe
    epochs: 6
    batch_size: 125
    schedule: linear
    muon_rate: 0.08
    learning_rate: 0.15
    momentum: 0.85
    weight_decay: 0
    augmentation: {shift: 1, flip: true}
  train_images: 45000  # the other 5,000 are for validation
  sam_radius: 0.3  # the paper's, which keeps validation accuracy within 2 points
  adversary: {eps: 8/255, steps: 2, relative_step: 0.625}
  test_images: 800
  attacked_seeds: 5
  steps: 40
  untargeted_steps: 20
  fmn_steps: 50
  fmn_images: 300
  resemblance_images: 600
  matching: {steps: 50, step_size: 0.3, images: 15000, epochs: 18}  # as many updates as the other networks
  relabelling: {steps: 8, step_size: 0.16, rand_learning_rate: 0.15, det_learning_rate: 0.15}

b:
  seen: [whitened_pooled, whitened_separable, whitened_plain]
  target: whitened_residual
  training: *recipe
  training_of:  # enough for each to pass 81% on validation images
    whitened_pooled: {epochs: 12}
    whitened_separable: {epochs: 16}
    whitened_plain: {epochs: 7}
    whitened_residual: {epochs: 7}
  test_images: 3000
  comparison_images: 400
  strong_images: 3000
  carlini_wagner: {steps: 50, searches: 4}
  active: {fractions: [0.2, 0.4, 0.6, 0.8], seeds: 3, test_images: 2000}
