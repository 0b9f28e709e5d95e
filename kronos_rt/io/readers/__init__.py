"""Reading bars from files and frames. `reading` is the entry point, and a source passes through three steps.

1. `sources` (files) or `frames` (data in memory) opens it as a `Sheet`: named columns of any type. `limits`
   bounds what a file may expand to.
2. `parsing` turns the sheet into `Rows` of numbers and instants. `standard` supplies the columns if they have the
   standard names and types. For any other sheet, `guessing` finds them.
3. `table` checks the rows and sorts them into a `Table`.
"""
