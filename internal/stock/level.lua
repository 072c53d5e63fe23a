-- KEYS[1]: the stock.
local text = redis.call('GET', KEYS[1])
local left = tonumber(text)
local unfit = not text and 'ERR cacheproxy: the stock is not set: SET the key to the units for sale'
  or not (left and left < 2 ^ 53 and left > -2 ^ 53 and (text == '0' or text:find('^%-?[1-9]%d*$')))
  and 'ERR value is not an integer or out of range'
