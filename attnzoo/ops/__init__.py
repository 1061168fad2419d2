"""The operations that blocks share. Each is declared once, as its reference form in plain torch."""
