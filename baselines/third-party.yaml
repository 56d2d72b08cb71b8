# Two agents that own their loop, beside SB3's PPO. Run it from the repository's root.
# agents/sarsa_script.py records itself into the same folder.
benchmarks:
  - {id: ContRL/NineRooms-v0, n_tasks: 5, steps_per_task: 40_000}
agents:
  - ppo
  - baselines/agents/torch_ppo.py:train
  - baselines/agents/q_learning.py:train
references: fresh
seeds: 3
out: results/third-party
