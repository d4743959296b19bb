# The papers' data sets, networks and schedules. This takes days on a GPU; a stopped run resumes.
# What is not given here has the papers' value by default: see docs/profiles.md.
dataset:
  a: [cifar10, svhn]
  b: [cifar10, cifar100]

a:
  architecture: resnet50
  training:
    epochs: 200
    schedule: steps
    milestones: [50, 100, 150]
    augmentation: {shift: 4, flip: true, degrees: 2, jitter: 0.25}
  attacked_seeds: 5

b:
  seen: [vgg19, resnext29, densenet121]
  target: wrn28
  pretrained: [densenet121]
  training: {schedule: steps, augmentation: {shift: 4, flip: true}}
  training_of:
    vgg19: {epochs: 164, milestones: [81, 122]}
    resnext29: {epochs: 300, milestones: [150, 225]}
    densenet121: {epochs: 164, milestones: [81, 122], learning_rate: 0.01}  # the paper gives none; this one is ours
    densenet190: {epochs: 300, milestones: [150, 225], batch_size: 64, weight_decay: 1e-4}
    wrn28: {epochs: 200, milestones: [60, 120, 160], decay: 0.2}
  fgsm_thresholds: {attackable: 2.56/255, robust: 20/255}
  pgd_thresholds: {attackable: 1.54/255, robust: 5.1/255}
  active: {fractions: [0.1, 0.2, 0.4, 0.6, 0.8]}

when:
  svhn:
    a:
      architecture: resnet18
      training:
        epochs: 20
        learning_rate: 0.01
        milestones: [10]
        augmentation: {shift: 4, flip: false, degrees: 8, jitter: 0}
      sam_radius: 0.1
      budgets:
        standard: [3/255, 5/255, 8/255, 16/255]
        sam: [3/255, 5/255, 8/255]
        robust: [3/255, 5/255, 8/255, 16/255]
  cifar100:
    b:
      seen: [vgg19, resnext29, densenet190]
