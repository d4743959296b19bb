# scikit-learn's digits, offline, in minutes. It shows how the methods work and does not test the papers.
dataset: digits
dpi: 80

a:
  architecture: tiny_plain
  training: {epochs: 10, batch_size: 64, augmentation: {shift: 1, degrees: 8}}
  sam_radius: 0.3
  adversary: {eps: 32/255, steps: 2, relative_step: 0.625}
  attacked_seeds: 3
  steps: 20
  relative_step: 0.2
  untargeted_steps: 10
  budgets:
    standard: [12/255, 20/255, 32/255, 48/255]
    adversarial: [32/255, 48/255, 64/255, 96/255]
    sam: [12/255, 20/255, 32/255, 48/255]
    robust: [20/255, 32/255, 48/255]
    comparison: [20/255, 32/255, 48/255]
  invariance_eps: 64/255
  sharpness_eps: 32/255
  fmn_steps: 40
  fmn_images: 100
  resemblance_images: 300
  matching: {steps: 50, step_size: 0.2}
  relabelling: {eps: 2, steps: 20, step_size: 0.4}

b:
  seen: [tiny_pooled, tiny_separable, tiny_plain]
  target: tiny_residual
  training: {epochs: 20, batch_size: 64, augmentation: {shift: 1, degrees: 8}}
  ceiling: 128/255
  comparison_images: 100
  carlini_wagner: {steps: 50, searches: 4}
  jsma_fraction: 0.3
  active:
    eps: 20/255
    fractions: [0.2, 0.4, 0.6, 0.8]
    seeds: 3
