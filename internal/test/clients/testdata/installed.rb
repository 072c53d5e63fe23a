# Fails unless Ruby has what app.rb needs.
require "active_support"
require "connection_pool"
require "redis"
