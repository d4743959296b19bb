# Yerlan Idelbayev's four published CIFAR-10 ResNets, of 92 to 93%. Nothing is trained from scratch.
# They are one family, not seeds of one recipe. Whatever needs SAM or adversarial training is left out.
dataset: cifar10

a:
  networks:
    standard: [published/resnet20, published/resnet32, published/resnet44, published/resnet56]
  training: {augmentation: {shift: 4, flip: true}}  # what they were trained with, for Table 1
  test_images: 500
  untargeted_steps: 20
  fmn_steps: 50
  fmn_images: 100

b:
  seen: [published/resnet20, published/resnet32, published/resnet44]
  target: published/resnet56
  validation_images: 2000
  test_images: 2000
  comparison_images: 120
  strong_images: 500
  carlini_wagner: {steps: 50, searches: 4}
  active: {fractions: [0.2, 0.5], seeds: 3, test_images: 400}
