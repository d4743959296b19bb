# The numbers that the two papers publish, by table and data set. Nothing here was measured by this project.
# Budgets (eps) are in 255ths. Accuracies and shares are percentages.
A1:
  columns: [input, target, source]
  cifar10: [[X_adv, 100.0, 0.0], [T(X_adv), 95.1, 4.5], [X⊥_adv, 98.1, 2.4], [T(X⊥_adv), 3.9, 85.7]]
A2:
  columns: &composition [eps, random_target_accuracy, below_0.01, below_0.05, below_0.1]
  cifar10: [[1, 66.5, 23.1, 51.4, 64.3], [3, 3.7, 14.3, 32.3, 39.6], [5, 0.7, 0.3, 10.4, 14.5], [8, 0.7, 0.0, 0.1, 0.2]]
A3:
  columns: *composition
  cifar10: [[5, 78.8, 9.0, 29.8, 42.8], [8, 61.6, 9.0, 26.1, 36.6], [16, 14.2, 7.5, 18.1, 24.5], [32, 1.4, 0.7, 2.3, 3.5]]
A4:
  columns: *composition
  cifar10: [[1, 79.1, 0.5, 9.2, 27.8], [3, 7.5, 0.5, 8.0, 16.2], [5, 0.7, 0.1, 1.8, 3.8], [8, 0.6, 0.0, 0.0, 0.2]]
A5:
  columns: [recipe, l2_mean, l2_sd, linf_mean, linf_sd]
  cifar10: [[standard, 0.38, 0.21, 0.013, 0.006], [sam, 0.38, 0.19, 0.013, 0.006], [adversarial, 1.61, 0.81, 0.051, 0.024]]
  svhn: [[standard, 0.65, 0.44, 0.021, 0.013], [sam, 0.59, 0.41, 0.019, 0.011], [adversarial, 1.03, 0.64, 0.045, 0.024]]
A6:
  columns: *composition
  cifar10: [[3, 42.2, 8.3, 27.8, 40.3], [5, 9.3, 7.7, 22.6, 30.9], [8, 2.0, 1.6, 6.4, 9.6]]
A7:
  columns: [model, clean_accuracy, at 3/255, at 8/255, at 16/255]
  cifar10:
    - [M, 94.1, 3.7, 0.7, 0.7]
    - [M_adv, 87.8, 83.2, 61.6, 14.2]
    - [M_NR, 81.5, 3.4, 2.0, 2.0]
    - [M_R, 84.5, 42.2, 2.0, 1.7]
A8:
  columns: [set, accuracy]
  cifar10: [[D_rand, 62.0], [D_det, 33.4]]
A9:
  columns: [set, accuracy]
  cifar10: [[D_rand⊥, 11.3], [D_det⊥, 7.8]]
A10:
  columns: *composition
  svhn: [[3, 47.7, 0.4, 22.3, 34.7], [5, 17.5, 0.2, 13.6, 21.5], [8, 4.0, 0.1, 0.6, 10.3], [16, 0.7, 0.0, 0.7, 1.2]]
  note: As printed. The 0.6 at 8/255 breaks the table's own trend and is probably a misprint.
A11:
  columns: *composition
  svhn: [[5, 82.1, 0.6, 5.2, 14.2], [8, 63.2, 0.4, 3.9, 9.4], [16, 15.9, 0.6, 3.8, 7.0], [32, 1.3, 0.1, 0.8, 1.3]]
A12:
  columns: *composition
  svhn: [[3, 64.0, 0.0, 0.0, 0.2], [5, 29.4, 0.0, 0.0, 0.1], [8, 8.3, 0.0, 0.0, 0.0]]
A13:
  columns: *composition
  svhn: [[3, 66.3, 2.2, 16.4, 31.9], [5, 37.5, 1.5, 12.6, 22.9], [8, 12.7, 1.0, 8.0, 14.0], [16, 1.6, 0.1, 1.2, 2.2]]
B1:
  columns: [model, accuracy]
  cifar10: [[vgg19, 93.3], [resnext29, 96.2], [densenet121, 87.5], [wrn28, 96.2]]
  cifar100: [[vgg19, 71.8], [resnext29, 82.5], [densenet190, 82.7], [wrn28, 81.6]]
B2:
  columns: &detection [setting, conf-s, conf-u, deep]
  cifar10: [[all, 0.693, 0.681, 0.683], [uni, 0.660, 0.643, 0.682], [spec, 0.239, 0.209, 0.206], [vspec, 0.010, 0.006, 0.006]]
  cifar100: [[all, 0.845, 0.851, 0.874], [uni, 0.792, 0.827, 0.831], [spec, 0.263, 0.261, 0.271], [vspec, 0.018, 0.018, 0.018]]
B3:
  columns: *detection
  cifar10: [[all, 0.501, 0.502, 0.435], [uni, 0.030, 0.090, 0.251], [spec, 0.486, 0.485, 0.422], [vspec, 0.300, 0.288, 0.254]]
  cifar100: [[all, 0.134, 0.161, 0.385], [uni, 0.026, 0.074, 0.565], [spec, 0.119, 0.141, 0.286], [vspec, 0.042, 0.061, 0.055]]
B4:
  columns: [attack, vgg, resnext, densenet]
  cifar10: [[PGD, 0.840, 0.849, 0.951]]
  cifar100: [[PGD, 0.947, 0.900, 0.911]]
B5:
  columns: [kind, conf-s, conf-u, deep]
  cifar10: [[attackable, 0.636, 0.754, 0.777], [robust, 0.008, 0.008, 0.048]]
  cifar100: [[attackable, 0.846, 0.871, 0.893], [robust, 0.005, 0.006, 0.233]]
B6:
  columns: *detection
  cifar10: [[all, 0.694, 0.776, 0.797], [uni, 0.636, 0.754, 0.777], [spec, 0.245, 0.245, 0.261], [vspec, 0.012, 0.012, 0.012]]
  cifar100: [[all, 0.886, 0.882, 0.907], [uni, 0.846, 0.871, 0.893], [spec, 0.167, 0.167, 0.167], [vspec, 0.006, 0.006, 0.006]]
B7:
  columns: *detection
  cifar10: [[all, 0.195, 0.291, 0.146], [uni, 0.008, 0.008, 0.048], [spec, 0.192, 0.288, 0.144], [vspec, 0.149, 0.221, 0.110]]
  cifar100: [[all, 0.088, 0.114, 0.307], [uni, 0.005, 0.006, 0.233], [spec, 0.084, 0.113, 0.277], [vspec, 0.041, 0.055, 0.095]]
B8:
  columns: [attack, vgg, resnext, densenet]
  cifar10: [[BIM, 0.871, 0.866, 0.950], [C&W, 0.869, 0.820, 0.945], [L-BFGS, 0.845, 0.825, 0.938], [JSMA, 0.838, 0.852, 0.901]]
  cifar100: [[BIM, 0.946, 0.914, 0.921], [C&W, 0.928, 0.919, 0.910], [L-BFGS, 0.936, 0.907, 0.928], [JSMA, 0.922, 0.899, 0.912]]
claims:  # as the notebooks state them, and what is published on CIFAR-10
  A1:
    statement: Ordinary adversarial samples survive augmentation; deliberate bugs do not.
    published: 95.1% keep the target, against 3.9%
  A2:
    statement: Bugs get rarer as the attack's budget grows.
    published: 64.3% bugs at 1/255, and 0.2% at 8/255
  A3:
    statement: Adversarial training raises the budget that an attack needs.
    published: 78.8% against 0.7% at 5/255, and 61.6% against 0.7% at 8/255
  A4:
    statement: Bugs sit in sharper dips of the loss than feature samples do.
    published: three example surfaces, no number
  A5:
    statement: Training for flatness (SAM) lowers the share of bugs.
    published: 27.8% bugs against 64.3% at 1/255, and 16.2% against 39.6% at 3/255
  A6:
    statement: SAM leaves the features as fragile; adversarial training hardens them.
    published: in L2, 0.38 standard, 0.38 SAM, 1.61 adversarial
  A7:
    statement: Training on robust data gives some robustness, but less than adversarial training.
    published: 3.7%, 42.2% and 83.2% at 3/255, and 9.6% bugs at 8/255
  A8:
    statement: A network trained on robust data relies on fragile features again.
    published: three example images, no number
  A9:
    statement: A network can learn from adversarial perturbations alone, unless they are bugs.
    published: D_NR 81.5%, D_rand 62.0%, D_det 33.4%, the ⊥ sets 11.3% and 7.8%
  B1:
    statement: A learnt detector finds attackable images better than confidence does.
    published: F1 0.682, against 0.660 and 0.643
  B2:
    statement: A learnt detector finds robust images better than confidence does.
    published: F1 0.251, against 0.030 and 0.090
  B3:
    statement: Different attacks agree on which images are easy to attack.
    published: from 0.820 to 0.951
  B4:
    statement: The detector still wins when another attack, PGD, labels the test images.
    published: attackable 0.777 against 0.636 and 0.754, robust 0.048 against 0.008 and 0.008
  B5:
    statement: The detector picks the best images for adversarial training.
    published: a plot, with the detector lowest at every fraction
estimates:  # the quantities in the claims' rules, worked out from the CIFAR-10 tables above
  A1: {"% keeping the target: ordinary − Eq 6": [91.2]}
  A2: {"% bugs: smallest ε − largest ε": [64.1]}
  A3: {"accuracy at 5/255:": [78.1], "accuracy at 8/255:": [60.9]}
  A5: {"% bugs at 1/255:": [36.5], "% bugs at 3/255:": [23.4], "% bugs at 5/255:": [10.7], "% bugs at 8/255:": [0.0]}
  A6:
    "mean ε_f in l2: sam": [1.0]
    "mean ε_f in linf: sam": [1.0]
    "mean ε_f in l2: adversarial": [4.24]
    "mean ε_f in linf: adversarial": [3.92]
  A7: {"mean accuracy under attack: M_R − M": [13.6], "mean accuracy under attack: M_adv − M_R": [37.7]}
  A9:
    test accuracy from D_NR: [81.5]
    test accuracy from D_rand: [62.0]
    test accuracy from D_det: [33.4]
    test accuracy from D_rand⊥: [11.3]
    test accuracy from D_det⊥: [7.8]
  B1: {"best F1, attackable: deep − conf-s": [0.022], "best F1, attackable: deep − conf-u": [0.039]}
  B2: {"best F1, robust: deep − conf-s": [0.221], "best F1, robust: deep − conf-u": [0.161]}
  B3:  # the mean over the paper's three networks
    "Spearman, FGSM with PGD": [0.880]
    "Spearman, FGSM with BIM": [0.896]
    "Spearman, FGSM with C&W": [0.878]
    "Spearman, FGSM with L-BFGS": [0.869]
    "Spearman, FGSM with JSMA": [0.864]
  B4:
    "best F1, attackable: deep − conf-s": [0.141]
    "best F1, attackable: deep − conf-u": [0.023]
    "best F1, robust: deep − conf-s": [0.040]
    "best F1, robust: deep − conf-u": [0.040]
