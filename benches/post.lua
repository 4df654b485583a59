-- For wrk: posts the file that its argument names, again and again, and prints the totals as JSON.

function init(arguments)
    wrk.method = "POST"
    wrk.body = assert(io.open(arguments[1], "rb")):read("*a")
end

function done(summary)
    local errors = summary.errors
    local failures = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    print(string.format('{"calls": %d, "seconds": %f, "failures": %d}', summary.requests, summary.duration / 1e6, failures))
end
