"""What a step costs on a device: estimated, fitted or stored."""
