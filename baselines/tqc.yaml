# An SB3-family class by its import path, beside SAC. It needs sb3-contrib and the box2d extra.
benchmarks:
  - {id: ContRL/LunarLanderContinuous-v0, n_tasks: 3, steps_per_task: 50_000}
agents:
  - sac
  - {algo: "sb3_contrib:TQC", settings: {top_quantiles_to_drop_per_net: 2}}
seeds: 3
out: results/tqc
