"""Qwen3.5 on AutoDeploy. The model, its ops and its loader import torch, but not the host."""
