# For a cluster like NERSC's Perlmutter. Put in your own paths and account, and then on a login node:
#
#   llenvs-ray prepare configs/slurm-nersc-podman-hpc.yaml
#   llenvs-ray slurm configs/slurm-nersc-podman-hpc.yaml --nodes 4 --time 2:00:00 --submit
output: /pscratch/sd/u/user/runs/terminal-bench
environment:
  name: terminal-bench@2.0
  set_aside: [oracle_fails, passes_without_work]
  params:
    environment_type: podman-hpc
    image_store: /pscratch/sd/u/user/llenvs-ray-images
    text_exec_mode: tmux_session
    tmux_bootstrap_if_missing: true
policy: {type: openai, base_url: "http://localhost:8000/v1", model: my-model}
branch: {states: all, rollouts_per_state: 8}
slurm:
  options: [--account=m0000_g, --qos=regular, --constraint=gpu, --gpus-per-node=4]
  # vLLM pins its own versions of Ray and PyTorch, so it has an environment of its own. Only this command activates it.
  model_server: >-
    source /pscratch/sd/u/user/vllm-env/bin/activate &&
    exec vllm serve /pscratch/sd/u/user/my-model --served-model-name my-model --host 0.0.0.0 --tensor-parallel-size 4
