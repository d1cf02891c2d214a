"""--report: what a build, sweep or bench found, as a page, a job summary or a spreadsheet."""
