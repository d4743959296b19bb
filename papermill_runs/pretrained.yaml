# Yerlan Idelbayev's four published CIFAR-10 ResNets, of 92 to 93%. Nothing is trained from scratch.
# They are one family, not seeds of one recipe. Notebooks that need SAM or adversarial training are skipped.
dataset: cifar10

a:
  networks:
    standard: [published/resnet20, published/resnet32, published/resnet44, published/resnet56]
  training: {augmentation: {shift: 4, flip: true}}  # what they were trained with, for Table 1
  test_images: 500
  attacked_seeds: 2
  untargeted_steps: 20

b:
  seen: [published/resnet20, published/resnet32, published/resnet44]
  target: published/resnet56
  validation_images: 2000
  test_images: 2000
  comparison_images: 150
  carlini_wagner: {steps: 50, searches: 4}
  active: {fractions: [0.2, 0.4, 0.6, 0.8], seeds: 3, test_images: 500}
