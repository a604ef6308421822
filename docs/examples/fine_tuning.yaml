# A thaw on a plateau, and a clipping rule for each of three optimizers. It is for LightningCLI, as callbacks.yaml is.
trainer:
  callbacks:
    - class_path: lightning_ballast.LayerFreezer
      init_args:
        schedule: {embed: 0.5, adapter: manual}
        unit: fraction
        thawing:
          class_path: lightning_ballast.rules.ThawOnPlateau
          init_args:
            parts: ["blocks.*", [stem, norm]]
            monitor: val_loss
            patience: 2
            min_delta: 1e-3
        warmup_steps: 1e2
    - class_path: lightning_ballast.GradientClip
      init_args:
        max_norm:
          - class_path: lightning_ballast.rules.PerTensorNorm
            init_args: {warmup_steps: 2e2}
          - 1e1
          - null
