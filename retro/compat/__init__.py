"""Other projects' class names, as thin views over our layers."""
