# Nothing beside metrics.csv, which every run writes.
{}
