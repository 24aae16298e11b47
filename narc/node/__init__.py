"""What runs on a runner node: the firewall check, the image cache, baking and templates."""
