# Not run. The agents of Dohare et al. (2024), who have 100 runs.
benchmarks: ContRL/SlipperyAnt-v0
agents:
  - algo: ppo
    grid:
      mitigations:
        - none
        - [l2, {tuned_adam: {betas: [0.99, 0.99], eps: 1e-8}}]
        - [l2, {tuned_adam: {betas: [0.99, 0.99], eps: 1e-8}}, continual_backprop]
        - recommended
references: fresh
seeds: 20
out: results/slippery-ant
