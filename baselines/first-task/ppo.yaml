# Each PPO preset on its benchmark's first task, cut short.
benchmarks:
  - {id: ContRL/CartPoleShift-v0, n_tasks: 1, steps_per_task: 4e4}
  - {id: ContRL/AcrobotShift-v0, n_tasks: 1, steps_per_task: 6e4}
  - {id: ContRL/LunarLander-v0, n_tasks: 1, steps_per_task: 1.5e5}
  - {id: ContRL/DMCWalker-v0, n_tasks: 1, steps_per_task: 1e5}
  - {id: ContRL/Quadruped-v0, n_tasks: 1, steps_per_task: 4e5}
  - {id: ContRL/MetaWorld20-v0, n_tasks: 1, steps_per_task: 2e5}
  - {id: ContRL/SlipperyAnt-v0, n_tasks: 1, steps_per_task: 4e5}
agents: ppo
seeds: 2
metrics: none
out: results/first-task-ppo
