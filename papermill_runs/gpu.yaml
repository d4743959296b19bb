# CIFAR-10 with ResNet-18 and narrow forms of paper B's networks, on short schedules.
# It is meant to take about an hour on one H100, which has not been measured.
dataset: cifar10

a:
  architecture: resnet18
  training:
    epochs: 15
    batch_size: 500
    learning_rate: 0.3
    augmentation: {shift: 4, flip: true, degrees: 2, jitter: 0.25}
  adversary: {eps: 8/255, steps: 4, relative_step: 0.35}
  test_images: 2000
  attacked_seeds: 5
  untargeted_steps: 20
  fmn_images: 1000
  matching: {steps: 150, step_size: 0.15}
  relabelling: {steps: 20, rand_learning_rate: 0.03, det_learning_rate: 0.3}

b:
  seen: [narrow_vgg19, narrow_resnext29, narrow_densenet]
  target: narrow_wrn28
  training: {epochs: 30, batch_size: 500, learning_rate: 0.3, augmentation: {shift: 4, flip: true}}
  comparison_images: 1000
  active: {fractions: [0.2, 0.4, 0.6, 0.8], seeds: 3}
