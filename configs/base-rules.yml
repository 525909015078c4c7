# How SmileChat is cleaned for the recipe `base`. Cutting out its long turns leaves short pieces that either speaker opens.
base: default
too_long: {max_chars: 90}
too_many_turns: {max_turns: 8}
no_chinese: true
# What a counsellor's notes and a forum call the two speakers.
blocklist: {builtin: false, words: [求助者, 支持者, 咨询师, 来访者, 题主, 楼主, 答主, 壹心理]}
