"""What the uses embed, rerank and classify share. Each reads whole texts, and gives a row for each."""
