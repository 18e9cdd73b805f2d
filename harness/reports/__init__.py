"""The report of a run: its format, its verdict, its pages, and checking, joining and comparing reports."""
