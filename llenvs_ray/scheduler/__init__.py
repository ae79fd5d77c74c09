"""What to run next: the plan, retries and resume, and the loop that drives a job."""
