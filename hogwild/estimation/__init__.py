"""What the workers of `hogwild.sklearn` run. It lies apart, so that they need not import scikit-learn."""
