"""The SAC trainer of Unity ML-Agents. Start reading at `agent.py`."""
