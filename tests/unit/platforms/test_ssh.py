"""The commands that delay traffic between SSH hosts."""

from curator_cluster.remote import shaping


def test_the_delay_commands_read_as_they_should():
    assert shaping.commands("ens3", {"10.0.0.2": (96, 0.523), "10.0.0.3": (0, 2)}) == [
        "qdisc add dev ens3 root handle cc1: htb",
        "filter add dev ens3 parent cc1: protocol ip prio 1 u32 match ip sport 22 0xffff flowid cc1:0",
        "class add dev ens3 parent cc1: classid cc1:1 htb rate 523000000bit burst 131072 cburst 131072 quantum 60000",
        "qdisc add dev ens3 parent cc1:1 netem delay 96000us limit 8368",
        "filter add dev ens3 parent cc1: protocol ip prio 2 u32 match ip dst 10.0.0.2/32 flowid cc1:1",
        "class add dev ens3 parent cc1: classid cc1:2 htb rate 2000000000bit burst 250000 cburst 250000 quantum 60000",
        "filter add dev ens3 parent cc1: protocol ip prio 2 u32 match ip dst 10.0.0.3/32 flowid cc1:2",
    ]
