// The benchmark's load: the SDK parses the `param`, and nothing is returned.

export default function handle(): void {}
