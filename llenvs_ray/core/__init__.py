"""The job file's models, the frozen data types and the errors. This package imports no other part of llenvs-ray."""
