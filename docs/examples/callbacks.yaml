# Every callback, for LightningCLI. Hydra takes the same values, with `_target_` in place of `class_path`.
trainer:
  callbacks:
    - class_path: lightning_ballast.Protection
      init_args: {folder: run, without: [BlackBox]}
    - class_path: lightning_ballast.EMA
      init_args:
        decay:
          class_path: lightning_ballast.rules.HalfLife
          init_args: {steps: 1e3}
        start_step: 2e3
        exclude: [head]
    - class_path: lightning_ballast.PostHocEMA
      init_args: {folder: posthoc, sigma_rels: [5e-2, 0.1], snapshot_every: 1e4}
    - class_path: lightning_ballast.EMATeacher
      init_args: {student: online, teacher: target, total_steps: 1e5}
    - class_path: lightning_ballast.GradientClip
      init_args:
        max_norm:
          class_path: lightning_ballast.rules.ZScoreNorm
          init_args: {max_norm: 1e1}
    - class_path: lightning_ballast.LayerFreezer
      init_args:
        schedule:
          stem: 1e3
          body: [[0, 9], [5e4, -1]]
    - class_path: lightning_ballast.UnusedParameters
    - class_path: lightning_ballast.NonFiniteGuard
      init_args: {max_consecutive: 1e2}
    - class_path: lightning_ballast.SpikeRollback
      init_args:
        max_loss: 1e3
        snapshot_every: 2e2
        outliers:
          class_path: lightning_ballast.rules.Outliers
          init_args: {sigmas: 8, window: 1e3}
    - class_path: lightning_ballast.BlackBox
      init_args: {max_bytes: 1e8}
    - class_path: lightning_ballast.LayerStats
      init_args: {every_n_steps: 1e3, depth: 2}
    - class_path: lightning_ballast.StepTimer
      init_args: {every_n_steps: 1e2}
    - class_path: lightning_ballast.EmbeddingCache
      init_args:
        module_names: [body]
    - class_path: lightning_ballast.InputNormalizer
      init_args:
        fields:
          pos: 4e0
          x: {mean: [1, 2], std: [2, 1e-1]}
        max_samples: 1e4
    - class_path: lightning_ballast.Checkpoints
      init_args: {folder: checkpoints, keep_every_n_steps: 1e4}
    - class_path: lightning_ballast.GlobalBatch
      init_args: {size: 1e3, weight: causal_labels}
    - class_path: lightning_ballast.ExactResume
      init_args: {seed: 0}
    - class_path: lightning_ballast.Preemption
      init_args: {dirpath: checkpoints, time_limit: 864e2}
    - class_path: lightning_ballast.Watchdog
      init_args: {floor: 6e2}
    - class_path: lightning_ballast.ReplicaCheck
      init_args: {every_n_steps: 1e3}
