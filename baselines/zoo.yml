# For RL Zoo. Its own evaluation would score another task than the one being trained, so switch it off:
#   python -m rl_zoo3.train --algo ppo --env ContRL/NineRooms-v0 --gym-packages contrl --conf-file baselines/zoo.yml --eval-freq -1
ContRL/NineRooms-v0:
  policy: MlpPolicy
  n_timesteps: 800_000
  n_steps: 128
  batch_size: 32
  n_epochs: 4
  callback:
    - contrl.sb3.MitigationCallback:
        mitigations: [layer_norm, {parseval: {strength: 1e-3, on: actor}}]
    - contrl.sb3.MetricsCallback
    - contrl.sb3.ContinualEvalCallback
