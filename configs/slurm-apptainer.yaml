# For a cluster with Apptainer, whose compute nodes reach the outside through a proxy. On a login node:
#
#   llenvs-ray prepare configs/slurm-apptainer.yaml
#   llenvs-ray slurm configs/slurm-apptainer.yaml --nodes 2 --cpus 32 --time 4:00:00 --submit
output: /scratch/user/runs/terminal-bench
environment:
  name: terminal-bench@2.0
  set_aside: [oracle_fails, passes_without_work]
  params:
    environment_type: apptainer-hpc
    image_store: /scratch/user/llenvs-ray-images
    pass_env: [http_proxy, https_proxy, no_proxy, PIP_INDEX_URL]
policy: {type: openai, base_url: "http://localhost:8000/v1", model: my-model}
branch: {states: all, rollouts_per_state: 8}
slurm:
  options: [--partition=gpu, --gpus-per-node=1, --mem=128G]
  setup: [module load apptainer, export LLENVS_RAY_SCRATCH=/tmp]
  # vLLM pins its own versions of Ray and PyTorch, so it runs from an image of its own.
  model_server: >-
    apptainer exec --nv --cleanenv --bind /scratch/user /scratch/user/vllm-openai.sif
    vllm serve /scratch/user/my-model --served-model-name my-model --host 0.0.0.0
