"""Our model on AutoDeploy."""
