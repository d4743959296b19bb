"""What a notebook builds its experiment from: profiles, jobs, claims and the published numbers."""
