# The cleaning rules for SmileChat in the recipe `base`.
# Long turns are cut out, which splits each dialogue into short ones that may start with either speaker.
base: default
too_long: {max_chars: 90}
too_many_turns: {max_turns: 8}
no_chinese: true
# Words from counselling notes and forums, such as "the client" and "the original poster".
blocklist: {builtin: false, words: [求助者, 支持者, 咨询师, 来访者, 题主, 楼主, 答主, 壹心理]}
