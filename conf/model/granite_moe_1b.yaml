# Granite 3.1 1B-A400M Instruct, a small mixture of experts
source: ibm-granite/granite-3.1-1b-a400m-instruct
revision: 0da7a48b0276d500ce5922fd2b33944091fc6c09
