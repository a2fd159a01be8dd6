"""What a step costs on this device, learned from the steps that it has run."""
