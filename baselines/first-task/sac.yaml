# Continual World's preset. Its first task, hammer, takes hours, so this is its sixth.
benchmarks: {id: ContRL/CW10-v0, steps_per_task: 3e4, options: {tasks: [handle-press-side]}}
agents: sac
seeds: 2
metrics: none
out: results/first-task-sac
