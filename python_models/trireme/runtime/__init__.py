"""The engine's processes: starting them, supervising them and recovering from their failures."""
