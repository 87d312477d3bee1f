-- What the caller sent. ARGV[1] is the envelope, which every call has, and ARGV[2] is the script's own request. Both
-- are JSON. Bytes, such as a `param`, never go through JSON: a request gives their index in ARGV.

return { envelope = cjson.decode(ARGV[1]), request = cjson.decode(ARGV[2]) }
