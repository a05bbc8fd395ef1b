"""The environments that stand for --gdn-replay and --no-gdn-replay. A server that lacks a flag ignores its variable."""

REPLAY = {"LLAMA_ARG_GDN_REPLAY": "1"}
NO_REPLAY = {"LLAMA_ARG_GDN_REPLAY": "0"}
