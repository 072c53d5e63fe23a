# Rails's cache store, with a thread for each caller. app_test.go has the arguments and the requests.
require "socket"
require "active_support"
require "active_support/cache"
require "active_support/notifications"

url, count = ARGV[0], Integer(ARGV[1])
# Rails takes an error for a miss, which would hide it from the test.
cache = ActiveSupport::Cache.lookup_store(:redis_cache_store, url: url, namespace: "cache", pool_size: count,
  error_handler: ->(exception:, **) { raise exception })

Array.new(count) do |i|
  Thread.new(Socket.for_fd(3 + i)) do |test|
    while (line = test.gets)
      verb, key = line.split
      begin
        test.puts(
          case verb
          when "fetch" then cache.fetch(key, expires_in: 3600) { test.puts("load"); test.gets.chomp }
          when "get" then cache.read(key) || "nil"
          when "delete" then cache.delete(key); "done"
          when "lock" then cache.write(key, 1, unless_exist: true, expires_in: 3600) ? "taken" : "busy"
          end
        )
      rescue StandardError => e
        test.puts("error: #{e.inspect}")
      end
    end
  end
end.each(&:join)
