/** An auction site's events: the same as in {@code src/nexmark.rs}, which describes them. */
final class Nexmark {
    static final long LENGTH = 10_000;
    static final long SLIDE = 2_000;

    private static final String[] NAMES = {"Ada", "Bruno", "Chiara", "Dmitri", "Esi", "Farid", "Greta", "Hiroshi"};
    private static final String[] CITIES = {"Bergen", "Cusco", "Dakar", "Hanoi"};

    sealed interface Event {
        long at();
    }

    record Person(long id, String name, String city, long at) implements Event {}

    record Auction(long id, long seller, long reserve, long at) implements Event {}

    record Bid(long auction, long bidder, long price, long at) implements Event {}

    private Nexmark() {}

    static Event event(long n) {
        long round = n / 50;
        long turn = n % 50;
        long at = n / 100;
        long bits = Work.mix(n);
        long more = Work.mix(bits);
        long newestPerson = 1_000 + round;
        long newestAuction = 1_000 + 3 * round + Math.min(turn, 3);
        if (turn == 0) {
            String name = NAMES[(int) Work.below(8, bits)] + " " + NAMES[(int) Work.below(8, more)];
            return new Person(newestPerson, name, CITIES[(int) (bits >> 8 & 3)], at);
        }
        long person = pick(newestPerson, (bits >> 8 & 3) > 0, 1_000, more);
        long price = 100 + (more >> 8 & 0xFFFF);
        if (turn <= 3) {
            return new Auction(newestAuction, person, price, at);
        }
        return new Bid(pick(newestAuction, (bits >> 12 & 1) > 0, 100, bits), person, price, at);
    }

    private static long pick(long newest, boolean isHot, long latest, long bits) {
        return isHot ? newest / 100 * 100 : newest - Work.below(latest, bits);
    }

    /** A result as one number. */
    static long figure(long first, long second, long third) {
        return Work.mix((first * 1_000_003 + second) * 1_000_003 + third);
    }
}
