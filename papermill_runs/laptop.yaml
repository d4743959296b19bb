# Real CIFAR-10 with small CNNs and short schedules, sized for two CPU cores.
dataset: cifar10

a:
  architecture: small_plain
  training: {epochs: 6, augmentation: {shift: 4, flip: true, degrees: 2, jitter: 0.25}}
  adversary: {eps: 8/255, steps: 2, relative_step: 0.625}
  test_images: 600
  attacked_seeds: 5
  steps: 40
  untargeted_steps: 20
  fmn_steps: 50
  fmn_images: 300
  derived_images: 20000
  derived_epochs: 10
  resemblance_images: 600
  matching: {steps: 60, step_size: 0.25}
  relabelling: {steps: 12}

b:
  seen: [small_pooled, small_separable, small_plain]
  target: small_residual
  training: {epochs: 8, augmentation: {shift: 4, flip: true}}
  test_images: 3000
  comparison_images: 400
  carlini_wagner: {steps: 50, searches: 4}
  active: {fractions: [0.2, 0.4, 0.6, 0.8], seeds: 3, test_images: 2000}
