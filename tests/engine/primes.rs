//! The `primes` example: its two primality tests, and its command line.

#[path = "../../examples/primes/prime.rs"]
mod prime;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::support::sorted;

fn sieve(limit: usize) -> Vec<u64> {
    let mut composite = vec![false; limit + 1];
    for n in 2..=limit.isqrt() {
        if !composite[n] {
            (n * n..=limit).step_by(n).for_each(|multiple| composite[multiple] = true);
        }
    }
    (2..=limit).filter(|&n| !composite[n]).map(|n| n as u64).collect()
}

#[test]
fn both_tests_agree_with_a_sieve() {
    assert_eq!((0..=300_000).filter(|&n| prime::is_prime(n)).collect::<Vec<_>>(), sieve(300_000));
    assert_eq!((0..=300_000).filter(|&n| prime::by_trial_division(n)).collect::<Vec<_>>(), sieve(300_000));
}

#[test]
fn the_fast_test_agrees_with_trial_division_where_its_bases_change() {
    for n in (4_759_123_141 - 1_000..4_759_123_141 + 1_000).chain((1 << 32) - 500..(1 << 32) + 500) {
        assert_eq!(prime::is_prime(n), prime::by_trial_division(n), "{n}");
    }
}

#[test]
fn strong_pseudoprimes_and_values_near_u64_max_are_classified_correctly() {
    let composites = [
        151 * 751 * 28_351,
        48_781 * 97_561,
        6_763 * 10_627 * 29_947,
        10_670_053 * 32_010_157,
        149_491 * 747_451 * 34_233_211,
        4_294_967_291 * 4_294_967_291,
    ];
    assert!(!composites.into_iter().any(prime::is_prime));
    let offsets_from_max: Vec<_> = (0..200).filter(|k| prime::is_prime(u64::MAX - k)).map(|k| k + 1).collect();
    assert_eq!(offsets_from_max, [59, 83, 95, 179, 189]);
}

fn create_command(flags: &str) -> Command {
    let mut command =
        Command::new(std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples/primes"));
    command.args(flags.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs the example, asserts that it succeeds, and returns its sorted output and its summary.
fn run(flags: &str) -> (Vec<u64>, String) {
    let output = create_command(flags).output().unwrap();
    assert!(output.status.success());
    let lines = String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    (sorted(lines), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn it_prints_each_prime_once_even_with_replays() {
    let (found, summary) = run("--limit 30000 --fail-every 3 --tasks 3 --trial-division");
    assert_eq!(found, sieve(30_000));
    assert!(summary.starts_with("acked=30000 failed=10000 "), "{summary}");
    assert_eq!(run("--from 18446744073709551550 --limit 18446744073709551615").0, [u64::MAX - 58]);
    assert_eq!(run("--from 10 --limit 9 --count").0, [0]);
}

#[test]
fn it_counts_the_primes_up_to_ten_million() {
    assert_eq!(run("--limit 10000000 --count").0, [664_579]);
}

#[test]
fn it_ends_quietly_when_its_pipe_closes() {
    let mut child = create_command("--forever").spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn it_drains_on_a_signal() {
    for signal in ["-INT", "-TERM"] {
        let mut child = create_command("--forever").spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| line.unwrap().parse().unwrap());
        // Read more than the pipe's capacity, so that the program has finished starting.
        let mut found: Vec<u64> = lines.by_ref().take(30_000).collect();
        assert!(Command::new("kill").args([signal, &child.id().to_string()]).status().unwrap().success());
        found.extend(lines);
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success());
        let acked = String::from_utf8(output.stderr).unwrap().split(['=', ' ']).nth(1).unwrap().parse().unwrap();
        assert_eq!(sorted(found), sieve(acked));
    }
}

#[test]
fn invalid_flag_prints_one_line_and_exits_nonzero() {
    for flags in ["--tasks 0", "--limit ten", "--fail-every 0", "--nonsense"] {
        let output = create_command(flags).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        assert_eq!(String::from_utf8(output.stderr).unwrap().lines().count(), 1, "{flags}");
    }
}
