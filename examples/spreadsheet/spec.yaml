# yaml-language-server: $schema=../../configs/schema.json
# Scores answers that are already in a table. An .xlsx file works the same way.
name: spreadsheet
dataset: answers.csv
evaluators:
  contains: {params: {ignore_case: true}}
  rougeL:
  rated:
    use: recorded
    inputs: {score: Stars}
group_by: [Topic]
