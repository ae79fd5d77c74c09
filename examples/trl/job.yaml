# The service for train.py. Start it with
#   llenvs-ray serve examples/trl/job.yaml
output: ../../runs/trl
environment:
  params:
    dataset_path: install-in-order
    max_steps: 5
policy: {type: caller}
cluster:
  max_containers: 32
