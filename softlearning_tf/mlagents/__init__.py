"""Unity ML-Agents' PPO, SAC and POCA trainers. Start reading at `agent.py`."""
