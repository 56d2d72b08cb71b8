# The full NineRooms protocol, 20 tasks of 40,000 steps, with the agents of Chung et al. (2024) at their settings.
benchmarks: ContRL/NineRooms-v0
agents:
  - {algo: ppo}
  - {algo: ppo, mitigations: parseval}
  - {algo: ppo, mitigations: layer_norm}
  - {algo: ppo, mitigations: shrink_and_perturb}
  - {algo: ppo, mitigations: l2_init}
  - {algo: ppo, mitigations: wasserstein}
references: fresh
seeds: 5
out: results/nine-rooms
