"""What joins the layers below into whole commands."""
