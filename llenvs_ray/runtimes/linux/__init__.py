"""What a container is made of on Linux. These modules run in processes that the fork server starts."""
